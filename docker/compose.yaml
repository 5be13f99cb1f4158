# Written by 'fabriclab compose'. Bring it up, run a verified allreduce, and take it down:
#
#   docker compose up --detach --wait
#   docker compose exec orchestrator fabriclab submit --set links.loss=1%
#   docker compose down --volumes

# 'fabriclab down' removes only what has this label.
x-labelled: &labelled
  labels: [fabriclab.cluster=true]

x-common: &common
  <<: *labelled
  image: ${COMPOSE_PROJECT_NAME}-fabriclab
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-ready: &ready
  test: [CMD, test, -e, /tmp/ready]
  interval: 10s
  start_period: 5m

x-worker: &worker
  <<: *common
  pull_policy: never
  volumes: ["worker-key:/run/fabriclab:ro"]
  healthcheck: *ready

x-monitor: &monitor
  <<: *labelled
  profiles: [monitoring]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  orchestrator:
    <<: *common
    healthcheck: *ready
    pull_policy: build
    build:
      context: ${FABRICLAB_SOURCE:-..}
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.13-slim}
    command:
      - fabriclab
      - up
      - /etc/fabriclab/upn512.yaml
      - --workers=17
      - --listen=0.0.0.0:7400
      - --remote=0.0.0.0:7401
      - --metrics=0.0.0.0:7402
      - --worker-key=/run/fabriclab/worker.key
      - --ready-file=/tmp/ready
    ports: ["127.0.0.1::7400"]
    volumes:
      - ./topology.yaml:/etc/fabriclab/upn512.yaml:ro
      - state:/var/lib/fabriclab
      - worker-key:/run/fabriclab
  "xpu0":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=xpu0, --ready-file=/tmp/ready]
  "nic0":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=nic0, --ready-file=/tmp/ready]
  "xpu1":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=xpu1, --ready-file=/tmp/ready]
  "nic1":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=nic1, --ready-file=/tmp/ready]
  "xpu2":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=xpu2, --ready-file=/tmp/ready]
  "nic2":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=nic2, --ready-file=/tmp/ready]
  "xpu3":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=xpu3, --ready-file=/tmp/ready]
  "nic3":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=nic3, --ready-file=/tmp/ready]
  "xpu4":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=xpu4, --ready-file=/tmp/ready]
  "nic4":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=nic4, --ready-file=/tmp/ready]
  "xpu5":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=xpu5, --ready-file=/tmp/ready]
  "nic5":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=nic5, --ready-file=/tmp/ready]
  "xpu6":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=xpu6, --ready-file=/tmp/ready]
  "nic6":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=nic6, --ready-file=/tmp/ready]
  "xpu7":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=xpu7, --ready-file=/tmp/ready]
  "nic7":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=nic7, --ready-file=/tmp/ready]
  "sw0":
    <<: *worker
    command: [fabriclab, worker, --join=orchestrator:7401, --key=/run/fabriclab/worker.key, --name=sw0, --ready-file=/tmp/ready]

  # docker compose --profile monitoring up --detach
  prometheus:
    <<: *monitor
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./monitoring:/etc/prometheus:ro"]
  grafana:
    <<: *monitor
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/fabriclab.json
    volumes: ["./monitoring/grafana:/etc/grafana/provisioning:ro"]

networks:
  default: *labelled

# The orchestrator makes the keys as it starts. The workers can see only their own.
volumes:
  state: *labelled
  worker-key: *labelled
