# An image of the `redpoll` command, for CPUs. docs/install.md shows how to run it.

FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package redpoll-cli --no-default-features

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home --home-dir /data redpoll
COPY --from=build /source/target/release/redpoll /usr/local/bin/
COPY LICENSE NOTICE /usr/local/share/doc/redpoll/

# Downloads and caches go to the home folder.
USER redpoll
WORKDIR /data
VOLUME /data

# A published port cannot reach the container's loopback address.
ENV REDPOLL_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["redpoll"]
CMD ["--help"]
