apiVersion: v1
kind: ServiceAccount
metadata:
  name: gleaner-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "agent") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gleaner-agent
  labels: {{- include "gleaner.labels" (list . "agent") | nindent 4 }}
rules:
  # An agent reads its node's plan.
  - apiGroups: [gleaner.dev]
    resources: [nodeplans]
    verbs: [list, watch]
  # It reports back. An admission policy holds it to its own node.
  - apiGroups: [gleaner.dev]
    resources: [nodeplans/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gleaner-agent
  labels: {{- include "gleaner.labels" (list . "agent") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gleaner-agent}
subjects:
  - {kind: ServiceAccount, name: gleaner-agent, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gleaner-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "agent") | nindent 4 }}
rules:
  # On OpenShift, no lesser stock constraint allows the host's PIDs and folders with the SELinux type spc_t. Elsewhere this grants nothing.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gleaner-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "agent") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gleaner-agent}
subjects:
  - {kind: ServiceAccount, name: gleaner-agent, namespace: {{ .Release.Namespace }}}
