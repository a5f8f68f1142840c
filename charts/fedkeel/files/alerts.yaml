# STALLED_SECONDS is replaced by monitoring.alerts.stalledSeconds.
groups:
  - name: fedkeel
    rules:
      - alert: FedkeelRunStalled
        # A finished aggregator ends within lingerSeconds, so it is not scraped for this long.
        # One that has just been resumed still shows its old commit, and is given the same time.
        expr: >-
          time() - max by (namespace, federation) (fedkeel_last_commit_timestamp_seconds) > STALLED_SECONDS
          and max by (namespace, federation) (fedkeel_rounds_target offset STALLED_SECONDSs)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.federation }} has committed no round for {{ $value | humanizeDuration }}"
      - alert: FedkeelSiteDown
        expr: max by (namespace, federation, site) (fedkeel_site_connected) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} of {{ $labels.namespace }}/{{ $labels.federation }} is not connected"
      - alert: FedkeelUpdatesRefused
        expr: sum by (namespace, federation) (increase(fedkeel_updates_total{outcome="refused"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.federation }} has refused updates; its status names the site"
      - alert: FedkeelFederationDegraded
        # This one fires when there is no aggregator to scrape, too.
        expr: max by (namespace, federation) (fedkeel_operator_federation_degraded) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.federation }} is degraded; its status says why"
      - alert: FedkeelFederationNotReady
        # One that has failed has ended, and would be named for as long as it exists.
        expr: >-
          max by (namespace, federation) (fedkeel_operator_federation_ready) == 0
          unless on (namespace, federation) fedkeel_operator_federation_phase{phase="Failed"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.federation }} has not trained for 30 minutes; its status says what it waits for"
      - alert: FedkeelConsortiumNotReady
        expr: max by (namespace, consortium) (fedkeel_operator_consortium_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Consortium {{ $labels.namespace }}/{{ $labels.consortium }} is not ready; its status says why"
