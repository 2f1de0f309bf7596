# The controller, for running in a cluster. The base must be Debian 13.
ARG BASE=debian:13.1-slim
FROM ${BASE}
ARG DEBIAN_FRONTEND=noninteractive
USER 0
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates git && rm -rf /var/lib/apt/lists/*
COPY sandboxctl /usr/local/bin/sandboxctl
USER 1000:1000
ENTRYPOINT ["sandboxctl"]
