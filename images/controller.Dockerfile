# Runs the controller in a cluster. BASE must be a Debian 13 image.
ARG BASE=debian:13.1-slim
FROM ${BASE}
ARG DEBIAN_FRONTEND=noninteractive
USER 0
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates git && rm -rf /var/lib/apt/lists/*
COPY sandboxctl /usr/local/bin/sandboxctl
USER 1000:1000
ENTRYPOINT ["sandboxctl"]
