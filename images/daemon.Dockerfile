# Contains only the daemon, for a pod's init container. Get the binary with `sandboxctl daemon export`.
FROM scratch
COPY sandboxd /sandboxd
USER 1000:1000
ENTRYPOINT ["/sandboxd"]
