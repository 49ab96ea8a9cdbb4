# Most findings show only while a server works, so they come and go with its load. The rules therefore ask for a share
# of the recent samples. The `and` ends an alert as soon as its server is gone.
groups:
  - name: numalaunch
    rules:
      - alert: NumalaunchBadlyBound
        expr: >-
          avg_over_time(numalaunch_finding{code!~"too-many-threads|idle-cores|throttled"}[10m]) > 0.25
          and numalaunch_finding
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.code }} in {{ $labels.name }} ({{ with $labels.pod }}pod {{ $labels.namespace }}/{{ . }},
            {{ end }}PID {{ $labels.pid }} on {{ $labels.instance }})
          description: The server's threads or pages are badly placed. Run `numalaunch check` on it for the remedy.

      # A server that loads its model on one thread shows idle-cores, so this one waits longer.
      - alert: NumalaunchWrongThreadCount
        expr: >-
          avg_over_time(numalaunch_finding{code=~"too-many-threads|idle-cores|throttled"}[10m]) > 0.25
          and numalaunch_finding
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.code }} in {{ $labels.name }} ({{ with $labels.pod }}pod {{ $labels.namespace }}/{{ . }},
            {{ end }}PID {{ $labels.pid }} on {{ $labels.instance }})
          description: The server's thread count does not fit its CPUs. Restart it through numalaunch, or resize it.

      # A note's series exists only while the note holds.
      - alert: NumalaunchWaitsForNeighbour
        expr: >-
          count_over_time(numalaunch_note{code="waits-for-neighbour"}[10m])
          / ignoring (code) count_over_time(numalaunch_threads[10m]) > 0.25
          and numalaunch_threads
        for: 15m
        labels: { severity: info }
        annotations:
          summary: >-
            {{ $labels.name }} waits for CPUs ({{ with $labels.pod }}pod {{ $labels.namespace }}/{{ . }},
            {{ end }}PID {{ $labels.pid }} on {{ $labels.instance }})
          description: Other work runs on the server's CPUs. Give the server CPUs of its own.

      - alert: NumalaunchExporterDown
        expr: up{job=~".*numalaunch.*"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The exporter on {{ $labels.instance }} does not answer
          description: No server on this node is being checked. See the exporter's log.

      # It answers with its last sample while a new one is overdue.
      - alert: NumalaunchSampleIsOld
        expr: timestamp(numalaunch_sample_timestamp_seconds) - numalaunch_sample_timestamp_seconds > 600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The exporter on {{ $labels.instance }} cannot finish a sample
          description: Its metrics are out of date. See its log, and raise its resources if it is short of CPU.
