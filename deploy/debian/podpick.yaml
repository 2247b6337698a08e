# podpick's set-up. A change takes effect as soon as you save it, and `podpick wait` says whether it did.
# /usr/share/doc/podpick/docs/plain-machines.md leads through it, and configuration.md there has every key.

# To let other machines in, make a key first. A change to this line, or to whether there is `tls`, needs `podpick restart`.
listen: 127.0.0.1:8080

# The user podpick must be able to read these files.
# tls: {certFile: cert.pem, keyFile: key.pem}

# A pool is a set of servers with the same model. Replace the `[]` with a list such as this:
#   - name: qwen
#     endpoints: [gpu-1:8000, gpu-2:8000]
#     apiKeyFile: qwen.key                  # if the servers want a key
#     aliases: {coder: Qwen/Qwen3-32B}      # further names for a model
pools: []

# This adds a client key below. From then on, every request needs one.
#   sudo podpick key --file /etc/podpick/podpick.yaml --team search
