{{- /* What RBAC cannot say. The API server evaluates these itself, with no webhook. */}}
{{- if .Values.rbac.admissionPolicies }}
{{- $account := printf "system:serviceaccount:%s" .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gleaner-agent-own-node
  labels: {{- include "gleaner.labels" (list . "agent") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [gleaner.dev], apiVersions: ["*"], resources: [nodeplans/status], operations: [UPDATE]}
  matchConditions:
    - {name: agent, expression: "request.userInfo.username == '{{ $account }}:gleaner-agent'"}
  validations:
    - expression: request.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: an agent may write only the status of its own node's NodePlan
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gleaner-operator-own-pods
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE, DELETE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [UPDATE, DELETE]}
  matchConditions:
    - {name: operator, expression: "request.userInfo.username == '{{ $account }}:gleaner-operator'"}
  validations:
    - expression: oldObject.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'gleaner'
      message: the operator may delete or change only the pods and Jobs that it made
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gleaner-operator-cordon-only
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - {name: operator, expression: "request.userInfo.username == '{{ $account }}:gleaner-operator'"}
  validations:
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.spec.?taints.orValue([]).filter(it, it.key != 'gleaner.dev/power' || it.effect != 'NoSchedule') ==
        oldObject.spec.?taints.orValue([]).filter(it, it.key != 'gleaner.dev/power' || it.effect != 'NoSchedule')
      message: the operator may annotate a node, but not change its labels or taints, except gleaner.dev/power:NoSchedule
      reason: Forbidden
---
# `gleaner fetch` creates the pod that such a ConfigMap describes, with the rights of whoever runs it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gleaner-reader-pods
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE]}
  matchConditions:
    - {name: reader, expression: "object.metadata.?name.orValue('').matches('[.](offline|scheduled)inference-reader$')"}
    - {name: not-operator, expression: "request.userInfo.username != '{{ $account }}:gleaner-operator'"}
  validations:
    # Its metadata may change, as when the garbage collector orphans it.
    - expression: request.operation == 'UPDATE' && object.?data == oldObject.?data
      message: only the operator may describe the pod with which gleaner fetch reads results
      reason: Forbidden
{{- range $name, $component := dict "agent-own-node" "agent" "reader-pods" "operator" "operator-own-pods" "operator" "operator-cordon-only" "operator" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gleaner-{{ $name }}
  labels: {{- include "gleaner.labels" (list $ $component) | nindent 4 }}
spec:
  policyName: gleaner-{{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
