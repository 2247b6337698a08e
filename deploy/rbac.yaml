---
# Source: podpick/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: "podpick", namespace: "podpick", labels: {app.kubernetes.io/name: podpick, app.kubernetes.io/instance: "podpick"}}
---
# Source: podpick/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {"name":"podpick-podpick-read"}
rules:
- {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [list, watch]}
- apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
  resources: [inferenceobjectives, inferencemodelrewrites]
  verbs: [list, watch]
- {apiGroups: [""], resources: [pods, services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
# Source: podpick/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {"name":"podpick-podpick-read"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "podpick-podpick-read"}
subjects: [{"kind":"ServiceAccount","name":"podpick","namespace":"podpick"}]
---
# Source: podpick/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "podpick", namespace: "podpick", labels: {app.kubernetes.io/name: podpick, app.kubernetes.io/instance: "podpick"}}
rules:
# Creating cannot be limited to a name.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: ["podpick"], verbs: [get, update]}
---
# Source: podpick/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "podpick", namespace: "podpick", labels: {app.kubernetes.io/name: podpick, app.kubernetes.io/instance: "podpick"}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "podpick"}
subjects: [{"kind":"ServiceAccount","name":"podpick","namespace":"podpick"}]
