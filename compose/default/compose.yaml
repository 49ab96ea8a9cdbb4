# Written by `numalaunch compose`. Start it with `docker compose up`.
x-numalaunch:
  schema: 1
  placement: "default"
  health-path: "/health"
services:
  replica-0:
    x-numalaunch:
      role: "replica"
    image: "vllm/vllm-openai-cpu:latest"
    entrypoint: []
    command:
      - "vllm"
      - "serve"
      - "HuggingFaceTB/SmolLM2-135M-Instruct"
      - "--dtype"
      - "float32"
      - "--max-model-len"
      - "256"
      - "--enforce-eager"
    environment:
      HF_TOKEN: null
      VLLM_CPU_KVCACHE_SPACE: "1"
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: "4g"
    healthcheck:
      test:
        - "CMD-SHELL"
        - "export no_proxy=127.0.0.1; curl -fsS http://127.0.0.1:8000/health || wget -qO- http://127.0.0.1:8000/health || python3 -I -S -c \"import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', int(sys.argv[1])); c.request('GET', sys.argv[2]); sys.exit(c.getresponse().status != 200)\" 8000 /health"
      interval: "5s"
      timeout: "30s"
      retries: 6
      start_period: "1h"
    init: true
    restart: "unless-stopped"
    stop_grace_period: "30s"
  replica-1:
    x-numalaunch:
      role: "replica"
    image: "vllm/vllm-openai-cpu:latest"
    entrypoint: []
    command:
      - "vllm"
      - "serve"
      - "HuggingFaceTB/SmolLM2-135M-Instruct"
      - "--dtype"
      - "float32"
      - "--max-model-len"
      - "256"
      - "--enforce-eager"
    environment:
      HF_TOKEN: null
      VLLM_CPU_KVCACHE_SPACE: "1"
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: "4g"
    healthcheck:
      test:
        - "CMD-SHELL"
        - "export no_proxy=127.0.0.1; curl -fsS http://127.0.0.1:8000/health || wget -qO- http://127.0.0.1:8000/health || python3 -I -S -c \"import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', int(sys.argv[1])); c.request('GET', sys.argv[2]); sys.exit(c.getresponse().status != 200)\" 8000 /health"
      interval: "5s"
      timeout: "30s"
      retries: 6
      start_period: "1h"
    init: true
    restart: "unless-stopped"
    stop_grace_period: "30s"
  nginx:
    image: "nginx:stable"
    entrypoint: ["sh", "/etc/numalaunch/start-nginx.sh"]
    command: ["/etc/numalaunch/nginx.conf", "/tmp/numalaunch", "/health"]
    volumes:
      - type: "bind"
        source: "./nginx.conf"
        target: "/etc/numalaunch/nginx.conf"
        read_only: true
      - type: "bind"
        source: "./start-nginx.sh"
        target: "/etc/numalaunch/start-nginx.sh"
        read_only: true
    ports: ["127.0.0.1:8000:8080"]
    healthcheck:
      test: ["CMD", "grep", "-q", "max_fails", "/tmp/numalaunch/live.conf"]
      interval: "5s"
      start_period: "1h"
    restart: "unless-stopped"
volumes:
  models:
    name: "numalaunch-models"
