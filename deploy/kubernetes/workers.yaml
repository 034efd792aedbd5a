# A worker on every node labelled fleetrpc/worker=true. Clients outside the cluster reach them through the relay.
#   fleetrpc token create cluster --role worker > worker.token
#   kubectl create secret generic fleetrpc-worker --from-file=token=worker.token
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fleetrpc-worker
spec:
  selector:
    matchLabels: {app: fleetrpc-worker}
  template:
    metadata:
      labels: {app: fleetrpc-worker}
    spec:
      nodeSelector: {fleetrpc/worker: "true"}
      terminationGracePeriodSeconds: 3600 # lets the current lease finish
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: worker
          image: fleetrpc:0.3.0
          args: [worker, --tracker, "fleetrpc-tracker:9190", --key, node, --name, $(NODE), --join-timeout, "0",
                 --token-file, /secret/token, --max-session-time, 55m]
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: work, mountPath: /data}
            - {name: token, mountPath: /secret, readOnly: true}
      volumes:
        - name: work
          emptyDir: {}
        - name: token
          secret: {secretName: fleetrpc-worker}
