apiVersion: v2
name: podpick
description: The controller of podpick, an LLM endpoint picker that runs inside Envoy
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
