"""Pure functions that build the Kubernetes objects of an LLMService.

The inputs are the service, the operator's configuration and a `BuildContext` of cluster state, so
`llmservice render` works offline. `pod` builds the model's pod template, and `children` builds all
the objects from that template.
"""
