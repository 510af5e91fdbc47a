# The server, without torch. From the repository's root: docker build -f docker/server.Dockerfile .
FROM python:3.11-slim AS build
COPY . /src
WORKDIR /src
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
# Both images use this user id, so that one can read what the other wrote.
RUN useradd --uid 10001 --create-home app && install -d -o app -g app /data/store /data/cache
USER 10001
WORKDIR /home/app
ENV PATH=/opt/venv/bin:$PATH FEATURESTORE=/data/store FEATURESTORE_CACHE=/data/cache
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health', timeout=4)"]
# On this address the server starts only with FEATURESTORE_TOKEN set.
CMD ["featurestore", "serve", "--host", "0.0.0.0", "--port", "8000"]
