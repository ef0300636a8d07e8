# All that Viceroy's client needs in a namespace. See docs/kubernetes.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: viceroy
rules:
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [create, get, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]  # Only for a controller in a pod: the lease on its workers.
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete]  # Add get to attach to existing pods through their Secret.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, delete]
  - apiGroups: [""]
    resources: [pods/portforward]  # Only for a client outside the cluster.
    verbs: [get, create]
  - apiGroups: [""]
    resources: [events]  # To say why a pod was not made.
    verbs: [list]
