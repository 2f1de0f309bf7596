# Deploys one controller. First apply rbac.yaml, and create the ConfigMap and Secrets as in docs/guides/kubernetes.md.
apiVersion: v1
kind: Service
metadata: { name: sandboxctl, namespace: sandboxctl }
spec:
  selector: { app.kubernetes.io/name: sandboxctl }
  ports: [{ name: https, port: 7443 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: sandboxctl, namespace: sandboxctl }
spec:
  # Controllers share no state, so do not add replicas. A second controller needs its own Service.
  replicas: 1
  serviceName: sandboxctl
  selector:
    matchLabels: { app.kubernetes.io/name: sandboxctl }
  template:
    metadata:
      labels: { app.kubernetes.io/name: sandboxctl }
    spec:
      serviceAccountName: sandboxctl
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: sandboxctl
          image: images.example.com/sandboxd/controller:0.1.0
          args: [serve, --listen=0.0.0.0:7443, --tls-cert=/etc/tls/tls.crt, --tls-key=/etc/tls/tls.key, --log-format=json]
          env:
            - { name: HOME, value: /tmp }
            - { name: XDG_CONFIG_HOME, value: /etc }
            - { name: XDG_STATE_HOME, value: /state }
          envFrom:
            - secretRef: { name: sandboxctl-secrets, optional: true }
          ports: [{ name: https, containerPort: 7443 }]
          readinessProbe:
            tcpSocket: { port: https }
            periodSeconds: 2
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: config, mountPath: /etc/sandboxctl }
            - { name: tls, mountPath: /etc/tls }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: sandboxctl } }
        - { name: tls, secret: { secretName: sandboxctl-tls } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 20Gi } }
