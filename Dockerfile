# pagefit on CPU.
#
#   docker build -t pagefit .
#   docker run --rm -p 127.0.0.1:8080:8080 -v pagefit-models:/models pagefit [MODEL] [options]

FROM python:3.12-slim-bookworm

COPY pyproject.toml constraints.txt README.md /src/
COPY pagefit /src/pagefit
RUN pip install --no-cache-dir -c /src/constraints.txt '/src[cpu]' && rm -r /src
COPY configs /configs

RUN useradd --create-home --uid 1000 pagefit && install -d -o pagefit /models
USER 1000
VOLUME /models

# Inside the container it listens on every address; `-p` decides who can reach it.
ENV HF_HOME=/models PAGEFIT_HOST=0.0.0.0
EXPOSE 8080

# The long start period is for the first download. If you move the port, do it with PAGEFIT_PORT.
HEALTHCHECK --start-period=10m CMD python -c "import sys, urllib.request as r; r.urlopen(sys.argv[1])" \
    "http://127.0.0.1:${PAGEFIT_PORT:-8080}/health"

ENTRYPOINT ["pagefit", "serve"]
