# Three Downbeat nodes on ports 8081 to 8083, PostgreSQL, and Kafka on port 9092 with the topic `events`.
#
#   export DOWNBEAT_ADMIN_TOKEN=$(openssl rand -hex 24) POSTGRES_PASSWORD=$(openssl rand -hex 24)
#   docker compose --file deploy/compose.yaml up --build

x-node: &node
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  stop_grace_period: 45s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres: { condition: service_healthy }
    topics: { condition: service_completed_successfully }

x-settings: &settings
  DOWNBEAT_STORE: postgres://postgres:${POSTGRES_PASSWORD:?set it to letters and digits}@postgres:5432/postgres
  DOWNBEAT_ADMIN_TOKEN: ${DOWNBEAT_ADMIN_TOKEN:?set it to a long random string}
  DOWNBEAT_KAFKA_BROKERS: kafka:19092
  DOWNBEAT_KAFKA_TOPICS: events

services:
  node-1:
    <<: *node
    environment: { <<: *settings, DOWNBEAT_NODE_NAME: node-1 }
    ports: ["127.0.0.1:8081:8080"]
  node-2:
    <<: *node
    environment: { <<: *settings, DOWNBEAT_NODE_NAME: node-2 }
    ports: ["127.0.0.1:8082:8080"]
  node-3:
    <<: *node
    environment: { <<: *settings, DOWNBEAT_NODE_NAME: node-3 }
    ports: ["127.0.0.1:8083:8080"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the image's first-run set-up already answers on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]

  # Waits for the broker, creates the topic and exits.
  topics:
    image: apache/kafka:4.4.0
    depends_on: [kafka]
    entrypoint: [/opt/kafka/bin/kafka-topics.sh]
    command: [--bootstrap-server, "kafka:19092", --create, --if-not-exists, --topic, events, --partitions, "12"]

volumes:
  postgres:
  kafka:
