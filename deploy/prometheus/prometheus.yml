rule_files: [alerts.yml]

scrape_configs:
  - job_name: downbeat
    scrape_interval: 15s
    authorization:
      credentials_file: downbeat-token  # a token with the read role
    static_configs:
      # Every node by its own address, not a load balancer's.
      - targets: ["127.0.0.1:8080"]
