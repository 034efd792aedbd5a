# Runs the workers' sessions as the user fleetrpc, apart from the workers and from each other. In this folder:
#   sudo chown root worker.token && sudo chmod 600 worker.token
#   docker compose --file compose.yaml --file session-user.yaml up --detach
services:
  worker:
    user: root
    command: [worker, --tracker, "tracker:9190", --key, container, --name, container, --count, "2",
              --join-timeout, "0", --token-file, /run/secrets/worker, --session-user, fleetrpc,
              --work-dir, /var/lib/fleetrpc/work, --cache-dir, /var/lib/fleetrpc/cache]
    environment: {HOME: /root}
    volumes: ["root-work:/var/lib/fleetrpc"]
    # Only the worker has these, to make each lease's namespaces. Docker's default AppArmor profile forbids mounts.
    cap_add: [SYS_ADMIN, SYS_PTRACE]
    security_opt: ["apparmor:unconfined"]

volumes:
  root-work:
