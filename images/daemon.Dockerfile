# The daemon alone, for a pod's init container. `sandboxctl daemon export` gives the file.
FROM scratch
COPY sandboxd /sandboxd
USER 1000:1000
ENTRYPOINT ["/sandboxd"]
