# export FEATURESTORE_TOKEN=…
# docker compose -f docker/compose.yaml up -d
# docker compose -f docker/compose.yaml run --rm ingest run --dataset cot_chains
name: featurestore

x-server-build: &server-build
  context: ..
  dockerfile: docker/server.Dockerfile

services:
  # The server cannot write to the volume, so this makes an empty store on the first start.
  create:
    build: *server-build
    command: ["python", "-c", "import featurestore; featurestore.open(create=True)"]
    healthcheck:
      disable: true
    volumes:
      - store:/data/store

  server:
    build: *server-build
    depends_on:
      create:
        condition: service_completed_successfully
    environment:
      FEATURESTORE_TOKEN: ${FEATURESTORE_TOKEN:-}
    ports:
      - "8000:8000"
    volumes:
      - store:/data/store:ro
      - cache:/data/cache
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health', timeout=4)"
      interval: 15s
      timeout: 5s
      start_period: 30s
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  ingest:
    profiles: [ingest]
    build:
      context: ..
      dockerfile: docker/ingest.Dockerfile
    environment:
      - HF_TOKEN
    volumes:
      - store:/data/store
      - models:/data/models
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  store:
  cache:
  models:
