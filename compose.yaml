# `docker compose up -d` on each machine, after `make node` has written .env. With no .env this is
# a one-machine demo. Both images start, and agree in the state volume on which one serves.
name: cake

x-build: &build
  context: .
  network: host
  args: [BASE, TORCH_BUILD, TORCH_INDEX, PIP_INDEX_URL, PIP_FIND_LINKS, PIP_NO_INDEX]

x-node: &node
  env_file:
    - path: .env
      required: false
  environment:
    CAKE_DEMO_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  # `gpus:` would fail on a host without NVIDIA's toolkit.
  runtime: ${CAKE_RUNTIME:-runc}
  # Broadcasts leave a container in no other way.
  network_mode: host
  volumes:
    - state:/var/lib/cake
    - models:/models
  restart: unless-stopped
  stop_grace_period: 15s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "3"}

services:
  cu13:
    <<: *node
    image: ${CAKE_IMAGE:-localhost/cake}:${CAKE_TAG:-0.1.0}-cu13
    build:
      <<: *build
      dockerfile: Dockerfile.cuda13
  cu129:
    <<: *node
    image: ${CAKE_IMAGE:-localhost/cake}:${CAKE_TAG:-0.1.0}-cu129
    build:
      <<: *build
      dockerfile: Dockerfile.cu129

volumes:
  state:
  models:
