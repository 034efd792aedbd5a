# A tracker and two workers. In this folder:
#   openssl rand -hex 24 > admin.token && docker compose up --detach tracker
#   fleetrpc token create containers --role worker --token-file admin.token > worker.token
#   docker compose up --detach
services:
  tracker:
    image: fleetrpc
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    command: [tracker, --host, 0.0.0.0, --state-dir, /data/tracker, --token-file, /run/secrets/admin]
    ports: ["127.0.0.1:9190:9190"]
    volumes: ["state:/data"]
    secrets: [admin]
    ulimits:
      nofile: 131072
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9190/healthz')"]
      interval: 10s

  worker:
    image: fleetrpc
    command: [worker, --tracker, "tracker:9190", --key, container, --name, container, --count, "2",
              --join-timeout, "0", --token-file, /run/secrets/worker]
    volumes: ["work:/data"]
    secrets: [worker]
    init: true
    stop_grace_period: 1h # lets the current leases finish
    restart: unless-stopped
    depends_on: [tracker]

volumes:
  state:
  work:

secrets:
  admin:
    file: admin.token
  worker:
    file: worker.token
