FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --target-dir target --root /built --path crates/broker-server \
    && cargo install --locked --target-dir target --root /built --path crates/textdist-client

FROM debian:bookworm-slim
# Bridges and dispatchers trust the system's certificate authorities.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 1883 -g 1883 -m 0700 /var/lib/holdfast
COPY --from=build /built/bin/ /usr/local/bin/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/holdfast/

# A number, so that an orchestrator can tell that it is not root.
USER 1883:1883
# The data folder is ./data unless the settings name another.
WORKDIR /var/lib/holdfast
VOLUME /var/lib/holdfast
EXPOSE 1883 8883 8080
ENTRYPOINT ["broker-server"]
