# pagefit on the CPU or on CUDA. docs/deployment.md says how to run it.
#
#   docker build -t pagefit .
#   docker build -t pagefit:cuda --build-arg BACKEND=cuda13 .

# CUDA's libraries come as wheels and its driver from the host, so one base serves both.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/pagefit
ENV PATH=/opt/pagefit/bin:$PATH

ARG BACKEND=cpu
COPY pyproject.toml constraints.txt README.md /src/
COPY pagefit /src/pagefit
RUN case "$BACKEND" in cpu | cuda13) ;; *) echo "BACKEND should be cpu or cuda13." >&2; exit 1 ;; esac \
    && pip install --no-cache-dir -c /src/constraints.txt "/src[$BACKEND]" \
    && rm -r /src
COPY configs /configs

# Downloads go to /data/huggingface, spilled pages to /data/pagefit/spill.
RUN useradd --create-home --uid 1000 pagefit && install -d -o pagefit -g pagefit /data
USER 1000
VOLUME /data
ENV XDG_CACHE_HOME=/data

# Inside the container it listens on every address; `-p` decides who can reach it.
ENV PAGEFIT_HOST=0.0.0.0
EXPOSE 8080

# The long start period is for the first download. If you move the port, do it with PAGEFIT_PORT.
HEALTHCHECK --start-period=30m --timeout=10s CMD no_proxy='*' python -c \
    "import sys, urllib.request as r; r.urlopen(sys.argv[1])" \
    "http://127.0.0.1:${PAGEFIT_PORT:-8080}/health"

ENTRYPOINT ["pagefit", "serve"]
