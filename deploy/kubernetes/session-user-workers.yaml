# In place of workers.yaml, for a shared lab: the worker is root, and runs its sessions as the user fleetrpc.
# It needs Kubernetes 1.30, and a namespace whose Pod Security level is privileged.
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
      securityContext: {runAsUser: 0}
      containers:
        - name: worker
          image: fleetrpc:0.3.0
          args: [worker, --tracker, "fleetrpc-tracker:9190", --key, node, --name, $(NODE), --join-timeout, "0",
                 --token-file, /secret/token, --max-session-time, 55m, --session-user, fleetrpc]
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext:
            appArmorProfile: {type: Unconfined} # the default one forbids mounts
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE, SETUID, SETGID, CHOWN, FOWNER, DAC_OVERRIDE, KILL]
          volumeMounts:
            - {name: work, mountPath: /data}
            - {name: token, mountPath: /secret, readOnly: true}
      volumes:
        - name: work
          emptyDir: {}
        - name: token
          secret: {secretName: fleetrpc-worker, defaultMode: 256} # 0400
