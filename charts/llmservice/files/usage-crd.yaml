# Generated from llm_operator.api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: llmusages.llmservice.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: llmservice.dev
  scope: Namespaced
  names:
    kind: LLMUsage
    plural: llmusages
    singular: llmusage
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        description: A service's requests and tokens, which its routers write. Read it with `llmservice
          usage`.
        properties:
          data:
            type: object
            description: The counts, in the format that data.formatVersion identifies.
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-map-type: atomic
