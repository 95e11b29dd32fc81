# One image holds every component. `make image` builds the binaries and runs this file.
ARG BASE=gcr.io/distroless/cc-debian13
FROM ${BASE}

LABEL org.opencontainers.image.title="Gleaner" \
      org.opencontainers.image.licenses="Apache-2.0"

# Nothing is run, so any machine builds it for any architecture.
ARG TARGETARCH
COPY ${TARGETARCH}/lib/ /usr/local/lib/
COPY ${TARGETARCH}/bin/ /usr/local/bin/

ENV PATH=/usr/local/bin:/usr/bin:/bin \
    ORT_DYLIB_PATH=/usr/local/lib/libonnxruntime.so
USER 65532:65532
