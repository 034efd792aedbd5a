# Push the image of deploy/docker to a registry of yours and name it below. Then:
#   kubectl create secret generic fleetrpc-admin --from-file=token=admin.token
apiVersion: v1
kind: Service
metadata:
  name: fleetrpc-tracker
spec:
  selector: {app: fleetrpc-tracker}
  ports:
    - {name: fleetrpc, port: 9190}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fleetrpc-tracker
spec:
  serviceName: fleetrpc-tracker
  replicas: 1 # two trackers would be two fleets
  selector:
    matchLabels: {app: fleetrpc-tracker}
  template:
    metadata:
      labels: {app: fleetrpc-tracker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: tracker
          image: fleetrpc:0.3.0
          args: [tracker, --host, 0.0.0.0, --state-dir, /data/tracker, --token-file, /secret/token, --max-job-storage, 20GiB]
          ports:
            - {name: fleetrpc, containerPort: 9190}
          readinessProbe:
            httpGet: {path: /healthz, port: fleetrpc}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: fleetrpc}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /data}
            - {name: token, mountPath: /secret, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: fleetrpc-admin}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 25Gi}
