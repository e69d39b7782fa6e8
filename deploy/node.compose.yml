# One hospital's node. docs/installing.md has the commands.
name: dopafed-node

services:
  node:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: dopafed-node
    # Otherwise `up` would keep the image that it built before the clone was updated.
    pull_policy: build
    entrypoint: [hold-node]
    command: [node, run]
    environment:
      DOPAFED_HOME: /state
      DOPAFED_MARKS: /marks
    # No proxy variable is named above, because even one without a value would override Docker's own settings.
    env_file:
      - path: /etc/dopafed.env
        required: false
    volumes:
      - state:/state
      - marks:/marks
      - type: bind
        source: ${DOPAFED_DATA:?Set DOPAFED_DATA to the folder of images}
        target: /data
        read_only: true
        bind:
          create_host_path: false
    restart: unless-stopped
    healthcheck:
      test: [CMD, dopafed, node, status]
      interval: 1m
      start_period: 1m
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # A core dump would hold images and keys.
    ulimits:
      core: 0

volumes:
  # The keys and the ledger. `docker compose down --volumes` would destroy them.
  state:
  # It shows if an older copy of `state` is put back. Never restore it.
  marks:
