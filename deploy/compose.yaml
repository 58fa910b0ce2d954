name: gaussnode
services:
  gaussnode:
    image: gaussnode:0.1.0
    build:
      context: ..
      target: cpu
    ports:
      - "127.0.0.1:8000:8000"
    environment:
      # Taken from the shell, if it is set there.
      GAUSSNODE_API_KEYS:
    read_only: true
    tmpfs:
      - /tmp:size=256m,mode=1777
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 5g
    stop_grace_period: 30s
    restart: unless-stopped
