# A worker for each GPU of every node labelled fleetrpc/gpu-worker=true. It needs NVIDIA's device plugin, the secret
# of workers.yaml, and an image that is built with --build-arg EXTRAS=arrays,tls,gpu and has your libraries.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fleetrpc-gpu-worker
spec:
  selector:
    matchLabels: {app: fleetrpc-gpu-worker}
  template:
    metadata:
      labels: {app: fleetrpc-gpu-worker}
    spec:
      nodeSelector: {fleetrpc/gpu-worker: "true"}
      terminationGracePeriodSeconds: 3600 # lets the current lease finish
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: worker
          image: fleetrpc-gpu:0.3.0
          args: [worker, --tracker, "fleetrpc-tracker:9190", --key, gpu, --name, $(NODE), --join-timeout, "0",
                 --token-file, /secret/token, --max-session-time, 55m, --gpus, all, --warm-gpu, --exclusive-gpu]
          resources:
            limits: {nvidia.com/gpu: 1} # as many as each node has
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
