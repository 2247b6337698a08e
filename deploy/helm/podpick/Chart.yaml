apiVersion: v2
name: podpick
description: The controller of podpick, an LLM endpoint picker that runs inside Envoy
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.26.0-0"
