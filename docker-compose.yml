# A trial on one machine: a server and three hospitals, each with its own volume. See docs/deployment.md.
#
#   docker compose up                            generated cells
#   DOPAFED_DATA=/my/images docker compose up    your own images, shared out among the hospitals
#   docker compose up pacs                       an Orthanc at http://127.0.0.1:8042, to try docs/pacs.md with
#
# The hospitals here approve the study without a person, so this is no way to run a real one.
name: dopafed-trial

x-service: &service
  image: dopafed-trial
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # A core dump would hold images and keys.
  ulimits:
    core: 0
  environment:
    DOPAFED_HOME: /state
    # A proxy from Docker's settings does not know this name. no_proxy stays as Docker sets it, for downloads.
    no_grpc_proxy: server

x-party: &party
  <<: *service
  depends_on:
    setup:
      condition: service_completed_successfully

services:
  # Stands in for the people who would carry the invitations and bring the data.
  setup:
    <<: *service
    build:
      context: .
      dockerfile: deploy/Dockerfile
    # Otherwise `up` would keep the image that it built before the clone was updated.
    pull_policy: build
    command: [trial, setup, --address, "server:8443", /homes/server, /homes/north, /homes/east, /homes/south]
    environment:
      DOPAFED_TRIAL_DATA: ${DOPAFED_DATA:+/data}
      DOPAFED_TRIAL_MODEL: ${DOPAFED_MODEL:-}
    volumes:
      - server:/homes/server
      - north:/homes/north
      - east:/homes/east
      - south:/homes/south
      - type: bind
        source: ${DOPAFED_DATA:-./deploy}
        target: /data
        read_only: true
        bind:
          create_host_path: false

  server:
    <<: *party
    command: [server, run, /state/study.toml, --out, /state/run]
    volumes: ["server:/state"]

  north:
    <<: *party
    command: [trial, hospital]
    volumes: ["north:/state"]

  east:
    <<: *party
    command: [trial, hospital]
    volumes: ["east:/state"]

  south:
    <<: *party
    command: [trial, hospital]
    volumes: ["south:/state"]

  # It has no login, so only this machine can reach it.
  pacs:
    profiles: [pacs]
    image: orthancteam/orthanc:24.12.0
    security_opt: ["no-new-privileges:true"]
    ulimits:
      core: 0
    environment:
      DICOM_WEB_PLUGIN_ENABLED: "true"
      ORTHANC__AUTHENTICATION_ENABLED: "false"
      ORTHANC__DICOM_ALWAYS_ALLOW_FIND: "true"
      ORTHANC__DICOM_ALWAYS_ALLOW_GET: "true"
    ports: ["127.0.0.1:8042:8042", "127.0.0.1:4242:4242"]
    volumes: ["pacs:/var/lib/orthanc/db"]

volumes:
  pacs:
  server:
  north:
  east:
  south:
