# BASE must be a Debian 13 image.
ARG BASE=debian:13.1-slim
FROM ${BASE}
ARG DEBIAN_FRONTEND=noninteractive
USER 0
COPY install/base /opt/install/
RUN /opt/install/base
COPY install/python /opt/install/
RUN /opt/install/python
COPY install/go /opt/install/
RUN /opt/install/go
COPY install/rust /opt/install/
RUN /opt/install/rust
COPY install/node /opt/install/
RUN /opt/install/node
ENV LANG=C.UTF-8 VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
LABEL sandboxd.languages=go,python,rust,typescript
USER sandbox
WORKDIR /workspace
CMD ["bash"]
