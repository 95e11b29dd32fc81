{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gleaner-view
  labels: {{- include "gleaner.labels" (list . "users") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  # A namespace's own objects. NodePlans name every tenant's pods, so they are left out.
  - apiGroups: [gleaner.dev]
    resources: [trainingjobs, onlineinferences, offlineinferences, scheduledinferences, modelprofiles]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gleaner-edit
  labels: {{- include "gleaner.labels" (list . "users") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  # For those who can run pods there anyway. Status is left out, since the guard keeps its state in it.
  - apiGroups: [gleaner.dev]
    resources: [trainingjobs, onlineinferences, offlineinferences, scheduledinferences, modelprofiles]
    verbs: [create, update, patch, delete, deletecollection]
  # kubectl scale.
  - apiGroups: [gleaner.dev]
    resources: [onlineinferences/scale]
    verbs: [get, update, patch]
{{- end }}
