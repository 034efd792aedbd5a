# fleetrpc token create prometheus --role viewer > fleetrpc.token
rule_files: [alerts.yaml]

scrape_configs:
  - job_name: fleetrpc
    authorization:
      credentials_file: fleetrpc.token
    static_configs:
      - targets: ["tracker:9190"]
