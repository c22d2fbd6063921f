apiVersion: v2
name: llmservice
description: An operator that turns an LLMService into a fast OpenAI-compatible endpoint.
type: application
version: 0.1.0
appVersion: 0.1.0
# Model pods use the sleep action of lifecycle hooks.
kubeVersion: ">=1.30.0-0"
