# Scales the model servers of the pool `default/llama` with KEDA. The trigger that asks for the most pods wins.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: llama
  namespace: default
spec:
  scaleTargetRef:
    name: llama
  # With `flowControl`, requests wait for the first pod, so this can be 0.
  minReplicaCount: 1
  maxReplicaCount: 16
  triggers:
  # One pod for every 32 requests that are running or waiting.
  - type: prometheus
    name: requests
    metadata:
      serverAddress: http://prometheus.monitoring:9090
      query: |
        (sum(llm_d_epp_inflight_requests{namespace="default", pool="llama", producer_name="inflight-load-producer"}) or vector(0))
        + sum(podpick_queue_length{namespace="default", pool="llama"})
      threshold: "32"
  # One pod for every 350,000 tokens of agents' contexts. Make that three quarters of one pod's cache.
  - type: prometheus
    name: sessions
    metadata:
      serverAddress: http://prometheus.monitoring:9090
      query: sum(podpick_sessions_needed_tokens{namespace="default", pool="llama"})
      threshold: "350000"
