"""What the HTML page shows beyond the other views: tiles, the layer table and the charts."""
