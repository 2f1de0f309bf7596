# Creates the namespaces, and grants the controller its permissions in the cluster. These do not include reading Secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: sandboxctl
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
apiVersion: v1
kind: Namespace
metadata:
  name: sandboxes
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: sandboxctl, namespace: sandboxctl }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: sandboxctl, namespace: sandboxes }
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, delete, get, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    resourceNames: [sandboxctl-deny-all, sandboxctl-probes]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: sandboxctl, namespace: sandboxes }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandboxctl }
subjects: [{ kind: ServiceAccount, name: sandboxctl, namespace: sandboxctl }]
---
# This ClusterRole and its binding let the controller find the default storage class. You can omit both if your profiles
# set `storage_class`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: sandboxctl }
rules:
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: sandboxctl }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sandboxctl }
subjects: [{ kind: ServiceAccount, name: sandboxctl, namespace: sandboxctl }]
