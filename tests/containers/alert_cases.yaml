# For `promtool test rules`. A value stands for one minute, `1x3` for four of them, and `_` for no sample.
rule_files: [../../docker/helm/numalaunch-exporter/files/alerts.yaml]

tests:
  - name: a fault that shows in every other sample fires until its pod is gone; a single sample does not
    interval: 1m
    input_series:
      - series: numalaunch_finding{code="threads-stacked", instance="h", pid="7", name="vllm", namespace="n", pod="p"}
        values: 1 0 1 0 1 0 1 0 1 0 1 0 1 0 1 0 stale
      - series: numalaunch_finding{code="remote-pages", instance="h", pid="8", name="vllm"}
        values: 1 0x40
    alert_rule_test:
      - { alertname: NumalaunchBadlyBound, eval_time: 9m }
      - alertname: NumalaunchBadlyBound
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, code: threads-stacked, instance: h, pid: "7", name: vllm, namespace: "n", pod: p }
            exp_annotations:
              summary: threads-stacked in vllm (pod n/p, PID 7 on h)
              description: The server's threads or pages are badly placed. Run `numalaunch check` on it for the remedy.
      - { alertname: NumalaunchBadlyBound, eval_time: 17m }

  - name: lasting throttling fires; a model that loads for a quarter of an hour does not
    interval: 1m
    input_series:
      - { series: 'numalaunch_finding{code="throttled", instance="h", pid="7", name="vllm"}', values: 1x40 }
      - { series: 'numalaunch_finding{code="idle-cores", instance="h", pid="8", name="vllm"}', values: 1x15 0x25 }
    alert_rule_test:
      - { alertname: NumalaunchWrongThreadCount, eval_time: 29m }
      - { alertname: NumalaunchBadlyBound, eval_time: 31m }
      - alertname: NumalaunchWrongThreadCount
        eval_time: 31m
        exp_alerts:
          - exp_labels: { severity: warning, code: throttled, instance: h, pid: "7", name: vllm }
            exp_annotations:
              summary: throttled in vllm (PID 7 on h)
              description: The server's thread count does not fit its CPUs. Restart it through numalaunch, or resize it.

  - name: a lasting wait fires; a rare one, or another note, does not
    interval: 1m
    input_series:
      - { series: 'numalaunch_threads{instance="h", pid="7", name="vllm"}', values: 9x40 }
      - { series: 'numalaunch_note{code="waits-for-neighbour", instance="h", pid="7", name="vllm"}', values: 1x20 stale }
      - { series: 'numalaunch_threads{instance="h", pid="8", name="vllm"}', values: 9x40 }
      - { series: 'numalaunch_note{code="waits-for-neighbour", instance="h", pid="8", name="vllm"}', values: 1 _x8 1 _x8 1 }
      - { series: 'numalaunch_note{code="pages-unreadable", instance="h", pid="8", name="vllm"}', values: 1x40 }
    alert_rule_test:
      - alertname: NumalaunchWaitsForNeighbour
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: info, instance: h, pid: "7", name: vllm }
            exp_annotations:
              summary: vllm waits for CPUs (PID 7 on h)
              description: Other work runs on the server's CPUs. Give the server CPUs of its own.
      - { alertname: NumalaunchWaitsForNeighbour, eval_time: 30m }

  - name: an exporter that stays down fires; one that restarts, or another job, does not
    interval: 1m
    input_series:
      - { series: 'up{job="numalaunch-exporter", instance="h"}', values: 1 0x20 }
      - { series: 'up{job="numalaunch-exporter", instance="restarts"}', values: 1x8 0x3 1x8 }
      - { series: 'up{job="node", instance="h"}', values: 0x20 }
    alert_rule_test:
      - { alertname: NumalaunchExporterDown, eval_time: 9m }
      - alertname: NumalaunchExporterDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: numalaunch-exporter, instance: h }
            exp_annotations:
              summary: The exporter on h does not answer
              description: No server on this node is being checked. See the exporter's log.

  - name: a sample that stops being renewed fires
    interval: 1m
    input_series:
      - { series: 'numalaunch_sample_timestamp_seconds{instance="h"}', values: 0+60x5 300x30 }
      - { series: 'numalaunch_sample_timestamp_seconds{instance="well"}', values: 0+60x35 }
    alert_rule_test:
      - { alertname: NumalaunchSampleIsOld, eval_time: 20m }
      - alertname: NumalaunchSampleIsOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: h }
            exp_annotations:
              summary: The exporter on h cannot finish a sample
              description: Its metrics are out of date. See its log, and raise its resources if it is short of CPU.
