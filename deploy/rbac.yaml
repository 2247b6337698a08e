apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podpick}
rules:
  - {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods, services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podpick}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podpick}
subjects: [{kind: ServiceAccount, name: podpick, namespace: podpick}]
