# One hospital's node. docs/operating.md has the commands.
name: dopafed-node

services:
  node:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: dopafed
    pull_policy: never
    command: [node, run]
    environment:
      DOPAFED_HOME: /state
      https_proxy: ${https_proxy:-${HTTPS_PROXY:-}}
      no_proxy: ${no_proxy:-${NO_PROXY:-}}
    volumes:
      - state:/state
      - type: bind
        source: ${DOPAFED_DATA:?Set DOPAFED_DATA to the folder of images}
        target: /data
        read_only: true
        bind:
          create_host_path: false
    restart: unless-stopped
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  # The keys and the ledger. `docker compose down --volumes` would destroy them.
  state:
