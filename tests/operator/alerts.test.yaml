rule_files: [rules.json]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'fedkeel_rounds_target{namespace="n", federation="stuck"}', values: 9x40}
      - {series: 'fedkeel_rounds_target{namespace="n", federation="fine"}', values: 9x40}
      - {series: 'fedkeel_rounds_target{namespace="n", federation="resumed"}', values: _x12 9x20}
      - {series: 'fedkeel_last_commit_timestamp_seconds{namespace="n", federation="resumed"}', values: _x12 0x20}
      - {series: 'fedkeel_last_commit_timestamp_seconds{namespace="n", federation="stuck"}', values: 0x40}
      - {series: 'fedkeel_last_commit_timestamp_seconds{namespace="n", federation="fine"}', values: 0+60x40}
      - {series: 'fedkeel_site_connected{namespace="n", federation="stuck", site="down"}', values: 1x5 0x35}
      - {series: 'fedkeel_site_connected{namespace="n", federation="fine", site="blip"}', values: 1x14 0x5 1x20}
      - {series: 'fedkeel_updates_total{namespace="n", federation="stuck", outcome="refused"}', values: 0x15 3x25}
      - {series: 'fedkeel_updates_total{namespace="n", federation="fine", outcome="ok"}', values: 0+1x40}
      - {series: 'fedkeel_operator_federation_degraded{namespace="n", federation="stuck", reason="Crashed"}', values: 1x40}
      - {series: 'fedkeel_operator_federation_ready{namespace="n", federation="stuck"}', values: 0x40}
      - {series: 'fedkeel_operator_federation_ready{namespace="n", federation="fine"}', values: 0x3 1x37}
      - {series: 'fedkeel_operator_federation_ready{namespace="n", federation="over"}', values: 0x40}
      - {series: 'fedkeel_operator_federation_phase{namespace="n", federation="over", phase="Failed"}', values: 1x40}
      - {series: 'fedkeel_operator_consortium_ready{namespace="n", consortium="stuck"}', values: 0x40}
      - {series: 'fedkeel_operator_consortium_ready{namespace="n", consortium="fine"}', values: 0x3 1x37}
    alert_rule_test:
      - {eval_time: 9m, alertname: FedkeelConsortiumNotReady}
      - eval_time: 20m
        alertname: FedkeelConsortiumNotReady
        exp_alerts:
          - exp_labels: {namespace: "n", consortium: stuck, severity: warning}
            exp_annotations: {summary: Consortium n/stuck is not ready; its status says why}
      - {eval_time: 29m, alertname: FedkeelFederationNotReady}
      - {eval_time: 9m, alertname: FedkeelRunStalled}
      - {eval_time: 9m, alertname: FedkeelSiteDown}
      - {eval_time: 9m, alertname: FedkeelUpdatesRefused}
      - {eval_time: 9m, alertname: FedkeelFederationDegraded}
      - {eval_time: 35m, alertname: FedkeelUpdatesRefused}
      - eval_time: 20m
        alertname: FedkeelRunStalled
        exp_alerts:
          - exp_labels: &stuck {namespace: "n", federation: stuck, severity: warning}
            exp_annotations: {summary: n/stuck has committed no round for 20m 0s}
      - eval_time: 20m
        alertname: FedkeelSiteDown
        exp_alerts:
          - exp_labels: {namespace: "n", federation: stuck, severity: warning, site: down}
            exp_annotations: {summary: Site down of n/stuck is not connected}
      - eval_time: 20m
        alertname: FedkeelUpdatesRefused
        exp_alerts:
          - exp_labels: *stuck
            exp_annotations: {summary: n/stuck has refused updates; its status names the site}
      - eval_time: 20m
        alertname: FedkeelFederationDegraded
        exp_alerts:
          - exp_labels: *stuck
            exp_annotations: {summary: n/stuck is degraded; its status says why}
      - eval_time: 35m
        alertname: FedkeelFederationNotReady
        exp_alerts:
          - exp_labels: *stuck
            exp_annotations: {summary: n/stuck has not trained for 30 minutes; its status says what it waits for}
