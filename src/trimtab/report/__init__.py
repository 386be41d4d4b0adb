"""report.html: one offline page on a monitor's verdicts and alerts, recorded block by block."""
