apiVersion: v1
kind: ServiceAccount
metadata:
  name: gleaner-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gleaner-operator
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
rules:
  # What users ask for.
  - apiGroups: [gleaner.dev]
    resources: [gleanerconfigs, onlineinferences, scheduledinferences]
    verbs: [list, watch]
  # Users' batch jobs, and those of schedules. One is deleted after its time to live, or to bound a schedule's history.
  - apiGroups: [gleaner.dev]
    resources: [offlineinferences]
    verbs: [get, list, watch, create, delete]
  # The status that they get back. That of an object which cannot be decoded is read, and added to.
  - apiGroups: [gleaner.dev]
    resources: [trainingjobs/status, onlineinferences/status, offlineinferences/status, scheduledinferences/status]
    verbs: [get, patch]
  # The report on the power budget.
  - apiGroups: [gleaner.dev]
    resources: [gleanerconfigs/status]
    verbs: [update]
  # Users' profiles, and those that are learned.
  - apiGroups: [gleaner.dev]
    resources: [modelprofiles]
    verbs: [get, list, watch, create, patch]
  # Warning of an autoscaler that lower clocks would mislead.
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list, watch]
  # GleanerConfig's lenders make and remove TrainingJobs.
  - apiGroups: [gleaner.dev]
    resources: [trainingjobs]
    verbs: [get, list, watch, create, patch, delete]
  # One plan for each node. The uninstall hook removes them all.
  - apiGroups: [gleaner.dev]
    resources: [nodeplans]
    verbs: [list, watch, create, patch, delete, deletecollection]
  # Where replicas fit, and which CPU and memory values their namespace demands.
  - apiGroups: [""]
    resources: [nodes, namespaces, resourcequotas, limitranges]
    verbs: [list, watch]
  # Which GPUs DRA offers, and which pods claim them.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  # Tainting the nodes of GleanerConfig's nodePower, and noting their phase.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # The reasons for each decision.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # Finding trainers and borrowers, running replicas, and marking those that are active or may move.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  # Removing a borrower that has no cores or was rejected, and draining a node.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # Offline jobs, and training run from a template, which restarts as a new Job.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  # Each service's address and its routers' identity, and the address of training that is run from a template.
  - apiGroups: [""]
    resources: [services, serviceaccounts]
    verbs: [get, list, watch, create, patch, delete]
  # The routers.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  # Their disruption budget.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # Letting them read their own list of replicas, and nothing else.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, list, watch, create, patch, delete]
  # Those lists, the descriptions of the pods with which `gleaner fetch` reads results, and the BMCs of nodes that are off.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gleaner-operator
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gleaner-operator}
subjects:
  - {kind: ServiceAccount, name: gleaner-operator, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gleaner-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
rules:
  # The BMCs' credentials. It can read no other namespace's Secrets.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  # Leader election. A rule for create cannot name its object.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # Renewing the lead, and taking it over.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gleaner-operator]
    verbs: [get, update]
  # The uninstall hook stops the operator.
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [gleaner-operator]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gleaner-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gleaner-operator}
subjects:
  - {kind: ServiceAccount, name: gleaner-operator, namespace: {{ .Release.Namespace }}}
