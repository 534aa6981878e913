# One server, two workers and their Postgres. docs/cluster.md lists the variables to put in .env.
x-quiesce: &quiesce
  build: .
  init: true # collects the processes that tools leave behind
  restart: unless-stopped
  stop_grace_period: 30s # for handing over
  depends_on:
    postgres: {condition: service_healthy}
  environment:
    QUIESCE_DATABASE_URL: postgresql://quiesce@postgres/quiesce
    PGPASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    QUIESCE_SECRET_KEY: ${QUIESCE_SECRET_KEY:?Set it in .env}
    QUIESCE_TOKEN: ${QUIESCE_TOKEN:?Set it in .env}
    QUIESCE_MODEL: ${QUIESCE_MODEL:?Set it in .env}
    OPENAI_BASE_URL: ${OPENAI_BASE_URL:-https://api.openai.com/v1}
    OPENAI_API_KEY: ${OPENAI_API_KEY:-}
  volumes:
    - workspace:/workspace
    - ./deploy:/app:ro

services:
  server:
    <<: *quiesce
    command: [serve, --host, 0.0.0.0, --no-work]
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *quiesce
    command: [worker, --host, 0.0.0.0, --port, "8000"]
    deploy: {replicas: 2}

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: quiesce
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, quiesce]
      interval: 2s
      retries: 30

volumes:
  database:
  workspace:
