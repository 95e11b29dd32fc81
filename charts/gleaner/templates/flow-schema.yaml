{{- /* A busy API server queues each client's requests, and a renewal behind the operator's other writes can cost the lead.
Reads of the Lease are left out, since the operator times those to learn whether the API server is busy. */ -}}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: gleaner-operator-lease
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 200
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: gleaner-operator, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: [{{ .Release.Namespace | quote }}]
          verbs: [create, update]
