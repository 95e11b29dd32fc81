apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gleaner-borrower
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
description: Pods on cores that training lends. Anything may preempt them, and they preempt nothing.
value: -100
preemptionPolicy: Never
