# From the project's root: docker build --file deploy/Dockerfile --tag downbeat:0.1.0 .

# The full image has the C toolchain, make and perl that OpenSSL, librdkafka and SQLite are built with.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --package downbeat \
    && install -D --strip target/release/downbeat /image/downbeat \
    && mkdir /image/data

# glibc and CA certificates; no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /image/downbeat /usr/local/bin/downbeat
COPY --from=build --chown=65532:65532 /image/data /data
USER 65532:65532
WORKDIR /data
VOLUME /data
# The built-in OpenSSL does not know where Debian keeps its certificates.
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
ENV DOWNBEAT_LISTEN=0.0.0.0:8080
ENV DOWNBEAT_LOG_FORMAT=json
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/downbeat"]
CMD ["serve"]
