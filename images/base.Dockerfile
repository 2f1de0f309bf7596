# BASE must be a Debian 13 image.
ARG BASE=debian:13.1-slim
FROM ${BASE}
ARG DEBIAN_FRONTEND=noninteractive
USER 0
COPY install/base /opt/install/
RUN /opt/install/base
ENV LANG=C.UTF-8
USER sandbox
WORKDIR /workspace
CMD ["bash"]
