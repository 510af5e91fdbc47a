# Ingest on a CUDA GPU. From the repository's root: docker build -f docker/ingest.Dockerfile .
# torch's wheels bring their own CUDA libraries, so the base image is enough. Triton, which some of torch's kernels
# use, compiles a launcher for each at run time, and needs a C compiler and Python's headers for that.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates gcc libc6-dev python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
WORKDIR /src
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt ".[ingest]"
# Both images use this user id, so that one can read what the other wrote.
RUN useradd --uid 10001 --create-home app && install -d -o app -g app /data/store /data/models
USER 10001
WORKDIR /home/app
ENV PATH=/opt/venv/bin:$PATH FEATURESTORE=/data/store HF_HOME=/data/models
ENTRYPOINT ["ingest"]
CMD ["--help"]
