"""Speech features and frame labels: HTK files, Kaldi archives, script files and MLF."""
